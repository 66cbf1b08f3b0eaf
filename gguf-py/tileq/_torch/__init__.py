"""What lies under tileq.torch: packed weights, and the custom ops on them."""
