"""Renders an evaluation in a terminal or as an HTML page. The statistics never import this package."""
