"""What builds the manual's site: Sphinx's settings, the navigation, and the references that come from the source."""
