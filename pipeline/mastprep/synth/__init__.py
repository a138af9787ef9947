"""A synthetic stand-in for FAIR-MAST: actuators drive a plasma, and every diagnostic follows from it."""
