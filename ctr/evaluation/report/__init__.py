"""Renders an evaluation for people: in a terminal, or as an HTML page. The statistics never import this."""
