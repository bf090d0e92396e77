// Consumer is a webhook that enters each payment in the ledger once, in order.
package main

import (
	"context"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const accept = `SELECT event FROM json_array_elements($1::json) message,
	commitpost.inbox_accept('ledger', 'ordered', message) event`
const ready = `SELECT * FROM commitpost.inbox_ready('ledger', 'ordered')`

type event struct {
	Subject string
	Data    struct{ Amount int64 }
}

// apply commits the inbox's record and the effects together.
func apply(ctx context.Context, db *pgxpool.Pool, query string, params ...any) error {
	return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, query, params...) // CollectRows reports its error.
		events, err := pgx.CollectRows(rows, pgx.RowTo[event])
		for i := 0; err == nil && i < len(events); i++ {
			_, err = tx.Exec(ctx, `INSERT INTO ledger (order_id, amount) VALUES ($1, $2)`,
				events[i].Subject, events[i].Data.Amount)
		}
		return err
	})
}

func main() {
	db, err := pgxpool.New(context.Background(), os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	go func() { // Parked events that have become ready since.
		for range time.Tick(time.Second) {
			if err := apply(context.Background(), db, ready); err != nil {
				log.Print(err)
			}
		}
	}()
	http.HandleFunc("POST /", func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err == nil {
			err = apply(r.Context(), db, accept, body)
		}
		if err != nil { // Otherwise 200, and only after the commit.
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Getenv("PORT"), nil))
}
