"""Result data types, their summaries and their codes. This package never imports `report`."""
