"""From labelled records to a report: the words that tell two labels apart, probes, baselines and thresholds."""
