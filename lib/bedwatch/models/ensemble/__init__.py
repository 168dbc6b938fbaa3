"""Boosted trees and a recurrent network on the stay's whole past, blended and calibrated."""
