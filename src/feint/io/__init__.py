"""Models, images and the run folder, in and out."""
