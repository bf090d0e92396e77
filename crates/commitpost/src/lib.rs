//! Transactional outbox and inbox: events that commit with your data and take effect once
