"""The Pallas Mosaic GPU kernel."""
