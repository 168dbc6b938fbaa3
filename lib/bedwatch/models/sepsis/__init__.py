"""Late-onset sepsis in preterm infants, from Garstman et al. 2023."""
