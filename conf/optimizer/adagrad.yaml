# Adagrad.
name: adagrad
