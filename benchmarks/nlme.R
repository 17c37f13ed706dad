source("harness.R")
suppressMessages(library(nlme))
table <- input(1)
d <- data.frame(id = factor(table[, 1]), y = table[, 2], t = table[, 3], dose = table[, 4])
job <- function() {
  fit <<- nlme(
    y ~ dose * exp(a) / (exp(v + a) - exp(c)) * (exp(-exp(c - v) * t) - exp(-exp(a) * t)),
    d, fixed = a + v + c ~ 1, random = pdDiag(a + v + c ~ 1), groups = ~id, start = c(0, -1, -3)
  )
}
seconds <- cpu_seconds(job)
output(seconds, fixef(fit), diag(as.matrix(fit$modelStruct$reStruct$id)) * fit$sigma^2, fit$sigma^2)
