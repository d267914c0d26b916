# 1.1 million characters of Shakespeare, downloaded on first use.
name: shakespeare
