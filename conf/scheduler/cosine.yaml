# Half a cosine from the peak to end_lr.
name: cosine
