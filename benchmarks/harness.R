# The timing rule of harness.py, but the best of three: early in a process R pauses once, for as
# long as fifty small fits. A job that takes over a second is run only once.
cpu_seconds <- function(job, at_least = 0.5) {
  clock <- function() sum(proc.time()[1:2])
  began <- clock()
  job()
  if (clock() - began > 1) return(clock() - began)
  min(replicate(3, {
    began <- clock()
    runs <- 0
    while (clock() - began < at_least) {
      job()
      runs <- runs + 1
    }
    (clock() - began) / runs
  }))
}

input <- function(index) unname(as.matrix(read.table(commandArgs(TRUE)[index])))
output <- function(...) cat(format(c(...), digits = 17), "\n")
