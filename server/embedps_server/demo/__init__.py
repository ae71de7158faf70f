"""`psctl demo`: a recommender trained through the public client, with NumPy only."""
