# Your own table: CSV, TSV, Parquet, JSON Lines, xlsx or npz.
name: table
