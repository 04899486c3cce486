"""Find what happened to a failing column, and which rows it affected."""
