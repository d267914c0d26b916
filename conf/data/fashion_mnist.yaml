# 70,000 images of clothing, 28 × 28 pixels, downloaded on first use.
name: fashion_mnist
