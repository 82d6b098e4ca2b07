# Fits a binary transition model with a random intercept by glmmTMB, and prints JSON.
#   Rscript glmmtmb.R DATA.csv
suppressMessages(library(glmmTMB))
data <- read.csv(commandArgs(TRUE)[1])
fit <- function() {
  began <- Sys.time()
  data$previous <- ave(data$y, data$id, FUN = function(y) c(NA, head(y, -1)))
  data$start <- ave(data$y, data$id, FUN = function(y) y[1])
  model <- glmmTMB(y ~ previous + start + trt + x1 + (1 | id), data, family = binomial)
  list(total = as.numeric(Sys.time() - began, units = "secs"), llf = as.numeric(logLik(model)))
}
runs <- replicate(3, fit(), simplify = FALSE)
cat(jsonlite::toJSON(runs[[which.min(sapply(runs, `[[`, "total"))]], auto_unbox = TRUE, digits = NA), "\n")
