# Your own images, in a folder for each class.
name: images
