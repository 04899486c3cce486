"""Loss monitoring: attributions, degradation detection and change points."""
