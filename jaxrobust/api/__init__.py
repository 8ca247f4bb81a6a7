"""Host code that composes checks, attacks and reports into whole jobs."""
