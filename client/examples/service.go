// A Go program that uses tensord through net/rpc and a stock MessagePack-RPC codec, with no
// library of ours. With Debian's golang-github-ugorji-go-codec-dev:
//
//	GO111MODULE=off GOPATH=/usr/share/gocode go run service.go 127.0.0.1:7464
//
// Given the name of a published decoder and a prompt of token ids too, it streams a generation:
//
//	GO111MODULE=off GOPATH=/usr/share/gocode go run service.go 127.0.0.1:7464 decoder 5 17 60
package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"log"
	"net"
	"net/rpc"
	"os"
	"strconv"
	"strings"

	"github.com/ugorji/go/codec"
)

// Map is the arguments of a call, or a part of them.
type Map = map[string]any

// Tensor is the protocol's dense value.
type Tensor struct {
	Dtype string `codec:"dtype"`
	Shape []int  `codec:"shape"`
	Data  []byte `codec:"data"`
}

func floats(numbers []float32, shape ...int) Tensor {
	var data bytes.Buffer
	check(binary.Write(&data, binary.LittleEndian, numbers))
	return Tensor{"float32", shape, data.Bytes()}
}

func (tensor Tensor) floats() []float32 {
	numbers := make([]float32, len(tensor.Data)/4)
	check(binary.Read(bytes.NewReader(tensor.Data), binary.LittleEndian, numbers))
	return numbers
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func connect(address string) *rpc.Client {
	connection, err := net.Dial("tcp", address)
	check(err)
	client := rpc.NewClientWithCodec(
		codec.MsgpackSpecRpc.ClientCodec(connection, &codec.MsgpackHandle{}))
	if token := os.Getenv("TENSORD_TOKEN"); token != "" {
		check(client.Call("server.hello", Map{"token": token}, new(Map)))
	}
	return client
}

func runOp(client *rpc.Client) {
	var result struct {
		Outputs []Tensor `codec:"outputs"`
	}
	inputs := []Tensor{floats([]float32{1, 2, 3}, 3), floats([]float32{10, 20, 30}, 3)}
	check(client.Call("op.run", Map{"op": "Add", "inputs": inputs}, &result))
	fmt.Println("sum:", result.Outputs[0].floats())
}

// An ONNX model loads the same way, with Map{"name": ..., "onnx": the bytes of its file}.
func loadScorer(client *rpc.Client) {
	graph := Map{
		"inputs":    []Map{{"name": "features", "dtype": "float32", "shape": []any{"batch", 2}}},
		"variables": Map{"weights": floats([]float32{2, -1}, 2)},
		"nodes": []Map{
			{"op": "MatMul", "inputs": []string{"features", "weights"}, "outputs": []string{"sum"}},
			{"op": "Relu", "inputs": []string{"sum"}, "outputs": []string{"score"}},
		},
		"outputs": []string{"score"},
	}
	check(client.Call("graph.load", Map{"name": "scorer", "graph": graph}, new(Map)))
}

// Any number of goroutines may call this at once; net/rpc pipelines them on one connection.
func score(client *rpc.Client, features Tensor) ([]float32, error) {
	var result struct {
		Outputs map[string]Tensor `codec:"outputs"`
	}
	arguments := Map{"graph": "scorer", "feeds": Map{"features": features}, "deadline_ms": 5000}
	if err := client.Call("graph.run", arguments, &result); err != nil {
		return nil, err
	}
	return result.Outputs["score"].floats(), nil
}

// generate hands each new token to receive, until that returns false. It returns "stop" or "length"
// if the generation finished. Its reads are unordered, so while one waits, other goroutines can use
// the connection.
func generate(client *rpc.Client, request Map, receive func(token int) bool) (string, error) {
	var started struct {
		Generation int64 `codec:"generation"`
	}
	if err := client.Call("generate.start", request, &started); err != nil {
		return "", err
	}
	generation := Map{"generation": started.Generation, "ordered": false}
	for {
		var reading struct {
			Tokens   []int  `codec:"tokens"`
			Finished string `codec:"finished"`
		}
		if err := client.Call("generate.read", generation, &reading); err != nil {
			return "", err
		}
		for _, token := range reading.Tokens {
			if !receive(token) {
				return "", client.Call("generate.stop", generation, new(Map))
			}
		}
		if reading.Finished != "" {
			return reading.Finished, nil
		}
	}
}

func streamTokens(client *rpc.Client, decoder string, words []string) {
	prompt := []int{}
	for _, word := range words {
		token, err := strconv.Atoi(word)
		check(err)
		prompt = append(prompt, token)
	}
	request := Map{"graph": decoder, "tokens": prompt, "max_tokens": 32}
	finished, err := generate(client, request, func(token int) bool {
		_, err := fmt.Print(token, " ")
		return err == nil
	})
	check(err)
	fmt.Printf("(%s)\n", finished)
}

func main() {
	if len(os.Args) < 2 {
		log.Fatal("usage: service HOST:PORT [DECODER TOKEN...]")
	}
	client := connect(os.Args[1])
	defer client.Close()
	if len(os.Args) > 2 {
		streamTokens(client, os.Args[2], os.Args[3:])
		return
	}
	runOp(client)
	loadScorer(client)

	// A refusal is "code: message", and leaves the connection usable.
	_, err := score(client, floats([]float32{1, 2, 3}, 1, 3))
	if refusal, ok := err.(rpc.ServerError); ok {
		code, message, _ := strings.Cut(string(refusal), ": ")
		fmt.Printf("refused as %s (%s)\n", code, message)
	}

	scores, err := score(client, floats([]float32{3, 1, 1, 3}, 2, 2))
	check(err)
	fmt.Println("scores:", scores)
}
