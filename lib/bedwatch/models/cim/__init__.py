"""The Criticality Index - Mortality (Patel et al. 2022)."""
