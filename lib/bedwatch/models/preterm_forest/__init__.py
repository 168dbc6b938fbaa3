"""The random forest for death within six hours in preterm infants (Lee et al. 2021)."""
