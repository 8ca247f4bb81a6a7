"""Reports: numbers with their counts, their threat model and the checks behind them."""
