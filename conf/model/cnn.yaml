# Convolutions with pooling, and then dense layers.
name: cnn
