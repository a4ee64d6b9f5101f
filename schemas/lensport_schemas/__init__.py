"""The types of lensport's messages and files. `json/` holds the JSON Schemas generated from them."""
