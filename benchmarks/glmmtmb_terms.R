source("harness.R")
suppressMessages(suppressWarnings(library(glmmTMB)))
table <- input(1)
options <- input(2)
d <- data.frame(y = table[, 1], a = factor(table[, 2]), b = factor(table[, 3]), s = table[, 4])
d$X <- table[, -(1:4), drop = FALSE]
formula <- list(
  y ~ 0 + X + (s | a), y ~ 0 + X + (1 | a) + (0 + s | a), y ~ 0 + X + (1 | a) + (1 | b)
)[[options[1]]]
family <- list(binomial, poisson, nbinom2)[[options[2]]]
job <- function() fit <<- suppressWarnings(glmmTMB(formula, d, family = family))
seconds <- cpu_seconds(job)
# In the order of theta, since the upper triangle by columns is the lower one by rows.
covariances <- unlist(lapply(VarCorr(fit)$cond, function(m) m[upper.tri(m, diag = TRUE)]))
output(seconds, fixef(fit)$cond, covariances, if (options[2] == 3) 1 / sigma(fit))
