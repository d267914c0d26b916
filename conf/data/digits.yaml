# 1,797 handwritten digits of 8 × 8 pixels, which ship with the package.
name: digits
