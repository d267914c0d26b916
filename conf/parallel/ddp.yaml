# A copy of the model on each device. On one device, the plain model.
name: ddp
