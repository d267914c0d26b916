# Stochastic gradient descent, with momentum if asked.
name: sgd
