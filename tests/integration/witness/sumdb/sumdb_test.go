// Checks a journal with Go's checksum-database packages, which share no code with ours.
// test_other_tools.py writes the folder that EVIDENCE names.
package sumdbcheck

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func files(t *testing.T, pattern string) (contents [][]byte) {
	for _, name := range must(filepath.Glob(filepath.Join(os.Getenv("EVIDENCE"), pattern))) {
		contents = append(contents, must(os.ReadFile(name)))
	}
	if len(contents) == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	return contents
}

func records(t *testing.T) [][]byte {
	all := bytes.Join(files(t, "journal/records/*.jsonl"), nil)
	return bytes.Split(bytes.TrimSuffix(all, []byte("\n")), []byte("\n"))
}

// open requires a signature under each form of the key: `key show`, and `key show --journal`.
func open(t *testing.T, signed []byte) tlog.Tree {
	var lines []string
	for _, vkey := range files(t, "*.vkey") {
		verifier := must(note.NewVerifier(strings.TrimSpace(string(vkey))))
		lines = strings.Split(must(note.Open(signed, note.VerifierList(verifier))).Text, "\n")
	}
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

func hashes(lines []string) (proof []tlog.Hash) {
	for _, line := range lines {
		proof = append(proof, must(tlog.ParseHash(line)))
	}
	return proof
}

func TestCheckpointsHaveTheRootsOfTheRecords(t *testing.T) {
	var stored []tlog.Hash
	reader := tlog.HashReaderFunc(func(indexes []int64) (found []tlog.Hash, _ error) {
		for _, index := range indexes {
			found = append(found, stored[index])
		}
		return found, nil
	})
	for n, line := range records(t) {
		stored = append(stored, must(tlog.StoredHashes(int64(n), line, reader))...)
	}
	for _, signed := range append(files(t, "journal/cosigned/*"), files(t, "journal/checkpoint")...) {
		if tree := open(t, signed); must(tlog.TreeHash(tree.N, reader)) != tree.Hash {
			t.Errorf("the root of size %d differs", tree.N)
		}
	}
}

func TestInclusionProofs(t *testing.T) {
	lines, tree := records(t), open(t, files(t, "journal/checkpoint")[0])
	var proofs []tlog.RecordProof
	if err := json.Unmarshal(files(t, "inclusion.json")[0], &proofs); err != nil {
		t.Fatal(err)
	}
	for n, line := range lines {
		if err := tlog.CheckRecord(proofs[n], tree.N, tree.Hash, int64(n), tlog.RecordHash(line)); err != nil {
			t.Errorf("record %d: %v", n, err)
		}
	}
}

func TestConsistencyProofsSentToWitnesses(t *testing.T) {
	roots := map[int64]tlog.Hash{}
	for _, request := range files(t, "requests/*") {
		head, signed, _ := strings.Cut(string(request), "\n\n")
		lines, tree := strings.Split(head, "\n"), open(t, files(t, "journal/cosigned/*")[len(roots)])
		if !strings.Contains(signed, tree.Hash.String()) {
			t.Fatalf("the checkpoint sent is not the one kept, of size %d", tree.N)
		}
		old := must(strconv.ParseInt(strings.TrimPrefix(lines[0], "old "), 10, 64))
		if len(roots) > 0 {
			if err := tlog.CheckTree(hashes(lines[1:]), tree.N, tree.Hash, old, roots[old]); err != nil {
				t.Errorf("from %d to %d: %v", old, tree.N, err)
			}
		}
		roots[tree.N] = tree.Hash
	}
}

func TestProofFiles(t *testing.T) {
	all := records(t)
	for _, file := range files(t, "*.tlog-proof") {
		head, signed, _ := strings.Cut(string(file), "\n\n")
		_, body, _ := strings.Cut(head, "\nindex ")
		if !strings.HasPrefix(head, "c2sp.org/tlog-proof@v1\n") {
			t.Fatal("the first line is wrong")
		}
		lines, tree := strings.Split(body, "\n"), open(t, []byte(signed))
		index := must(strconv.ParseInt(lines[0], 10, 64))
		if err := tlog.CheckRecord(hashes(lines[1:]), tree.N, tree.Hash, index, tlog.RecordHash(all[index])); err != nil {
			t.Errorf("record %d: %v", index, err)
		}
	}
}
