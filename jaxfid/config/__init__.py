"""Every setting, the presets that fill them, and the limits on input."""
