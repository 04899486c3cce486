"""Read each library's trees into library-neutral types, and build the forest."""
