"""From monitor archives to the blocks of `signals`."""
