"""Attribution of each row's loss to its features."""
