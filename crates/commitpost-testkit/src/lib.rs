//! Real servers, a fault proxy and a delivery oracle for commitpost's tests
