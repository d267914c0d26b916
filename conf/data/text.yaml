# Your own text: plain, JSON Lines, Parquet or a table, or a Hugging Face data set.
name: text
