# Lion: steps by the sign of the momentum, so it wants a lower rate than AdamW.
name: lion
