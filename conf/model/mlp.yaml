# A multilayer perceptron.
name: mlp
