# RMSprop.
name: rmsprop
