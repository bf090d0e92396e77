SET DateStyle = ISO;
SET IntervalStyle = postgres;
SET extra_float_digits = 3;
SET bytea_output = hex;
SET quote_all_identifiers = off;
