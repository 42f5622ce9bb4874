"""What RP-LDS, the SVAE and the deep Kalman filters share."""
