"""Tables as a pure function of measurements.csv and candidates.csv.gz."""
