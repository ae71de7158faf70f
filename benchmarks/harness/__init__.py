"""What suites are built from. Workers import it in other environments, so it re-exports nothing."""
