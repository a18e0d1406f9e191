"""Facts about ATen that hold on every device."""
