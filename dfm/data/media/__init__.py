"""Videos and images, decoded as a player shows them."""
