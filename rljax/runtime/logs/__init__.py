"""What a run reports: metrics, samples, plots and the terminal."""
