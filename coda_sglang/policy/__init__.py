"""The paper in plain Python: values in, decisions out."""
