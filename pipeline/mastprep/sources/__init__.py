"""Where shots come from: folders and tars, read in place, and servers, read through a mirror."""
