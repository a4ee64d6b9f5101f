"""Write the parts of a bundle that are not graphs: its manifest, its model card and its further lenses."""
