module shapes

go 1.20
