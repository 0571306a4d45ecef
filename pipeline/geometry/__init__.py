"""Who holds which elements: tiles, layouts, chunk grids and reshard plans. Pure functions of metadata."""
